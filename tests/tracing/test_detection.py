import pytest
import torch

import lcm
from lcm.tracing.detection import ASSUMPTION

torchvision = pytest.importorskip("torchvision")


def build(name, device="meta"):
    with torch.device(device):
        return getattr(torchvision.models.detection, name)(weights=None, weights_backbone=None)


def inputs(count, device):
    with torch.device(device):
        target = {
            "boxes": torch.tensor([[30.0, 40, 120, 200], [100, 10, 300, 90]]),
            "labels": torch.ones(2, dtype=torch.int64),
            "masks": torch.ones(2, 240, 320, dtype=torch.uint8),
            "keypoints": torch.ones(2, 17, 3),
        }
        return [torch.ones(3, 240, 320) for _ in range(count)], [dict(target) for _ in range(count)]


def pooled(graph, size):
    shapes = [node.op.outputs[0].shape for node in graph.nodes if node.name == "torchvision.roi_align"]
    return sum(shape[0] for shape in shapes if shape[-1] == size)


@pytest.mark.parametrize(
    ("name", "device", "detections", "regions"),
    [
        ("fasterrcnn_resnet50_fpn", "cpu", 100, {7: (1000, 512)}),
        ("maskrcnn_resnet50_fpn", "meta", 100, {7: (1000, 512), 14: (100, 128)}),
        ("keypointrcnn_resnet50_fpn", "cpu", 100, {7: (1000, 512), 14: (100, 128)}),
        ("retinanet_resnet50_fpn", "meta", 300, {}),
        ("fcos_resnet50_fpn", "meta", 100, {}),
        ("ssd300_vgg16", "cpu", 200, {}),
        ("ssdlite320_mobilenet_v3_large", "meta", 300, {}),
    ],
)
def test_a_detector_reaches_its_limits(name, device, detections, regions):
    model, (images, targets) = build(name), inputs(2, device)
    inferring = lcm.capture(model.eval(), (images[:1],), device="a100")
    training = lcm.capture(
        model.train(), (images, targets), device="a100", train=True, loss=lambda parts: sum(parts.values())
    )
    assert {spec.shape[0] for _, spec in inferring.outputs} == {detections}
    assert {size: (pooled(inferring, size), pooled(training, size) // 2) for size in regions} == regions
    assert (inferring.batch_size, training.batch_size) == (1, 2)
    assert inferring.guessed
    assert ASSUMPTION in inferring.assumptions
    gradients = sum(storage.size_bytes for storage in training.storages if storage.kind == "gradient")
    assert gradients == sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)


def test_no_more_classes_pass_the_threshold_than_a_softmax_allows():
    graph = lcm.capture(build("fasterrcnn_resnet50_fpn").eval(), (inputs(1, "meta")[0],), device="a100")
    boxes = [node.op.inputs[0].shape[0] for node in graph.nodes if node.name == "torchvision.nms"]
    assert boxes[1:] == [19 * 1000]


def test_real_boxes_are_really_suppressed():
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 10], [20, 20, 30, 30]])
    graph = lcm.capture(torchvision.ops.nms, (boxes, torch.ones(3), 0.5), device="a100")
    assert (graph.outputs[0][1].shape, graph.guessed) == ((2,), False)


def test_a_list_of_batches_is_no_batch_of_images():
    assert lcm.capture(torch.cat, ([torch.ones(8, 5, 4)] * 2,), device="a100").batch_size == 8
