"""A SAM 2 of transformers with a few random weights."""

import torch
import transformers


def save_tiny_sam(folder):
    backbone = {"hidden_size": 8, "embed_dim_per_stage": [8, 16, 32, 64]}
    backbone |= {"model_type": "sam2_hiera_det_model"}
    backbone |= {"blocks_per_stage": [1, 1, 1, 1], "global_attention_blocks": []}
    vision = {"backbone_config": backbone, "backbone_channel_list": [64, 32, 16, 8]}
    vision |= {"backbone_feature_sizes": [[64, 64], [32, 32], [16, 16]]}
    config = transformers.Sam2Config(
        vision_config=vision, prompt_encoder_config={"image_size": 256}
    )
    torch.manual_seed(0)
    transformers.Sam2Model(config).save_pretrained(folder)
    return folder
