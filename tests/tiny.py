"""Overrides for a model that takes a step in a few hundredths of a second, with no download."""

TINY = {
    "model.backbone.name": "test_resnet",
    "model.backbone.pretrained": False,
    "model.fpn.channels": 16,
    "model.rpn.samples": 64,
    "model.box_head.fc_width": 64,
    "model.box_head.samples": 32,
    "model.mask_head.convs": 1,
    "model.mask_head.channels": 16,
    "model.anchors.sizes": [[16], [32], [64], [128], [256]],
    "preprocess.short_side": 64,
    "optim.lr": 3e-3,
    "train.batch_size": 2,
    "train.validation_loss_images": 2,
    "device": "cpu",
}

FOUNDATION = {
    "model.foundation.enabled": True,
    "model.foundation.name": "test_vit",
    "model.foundation.pretrained": False,
    "model.foundation.blocks": [1, 2],
}
FINE_MASKS = {"model.mask_head.detail": True, "model.mask_head.points": 256}
ACCURATE = FOUNDATION | FINE_MASKS | {"optim.name": "muon"}
