"""The two models: with their published weights, or with random ones at full or tiny size."""

from __future__ import annotations

from typing import Any

import torch

CHECKPOINTS = {"sam": "facebook/sam-vit-base", "sam2": "facebook/sam2.1-hiera-tiny"}

_TINY_HEADS = {
    "prompt_encoder_config": {"hidden_size": 32, "image_size": 64, "mask_input_channels": 4},
    "mask_decoder_config": {
        "hidden_size": 32,
        "mlp_dim": 32,
        "num_attention_heads": 2,
        "iou_head_hidden_dim": 16,
    },
}
_TINY_ENCODERS = {
    "sam": {
        "hidden_size": 16,
        "output_channels": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 64,
        "window_size": 3,
        "global_attn_indexes": [1],
        "num_pos_feats": 16,
    },
    "sam2": {
        "backbone_config": {
            "model_type": "sam2_hiera_det_model",
            "hidden_size": 8,
            "image_size": [64, 64],
            "blocks_per_stage": [1, 1, 2, 1],
            "embed_dim_per_stage": [8, 16, 32, 64],
            "num_attention_heads_per_stage": [1, 1, 2, 2],
            "window_size_per_stage": [8, 4, 6, 2],
            "global_attention_blocks": [3],
        },
        "backbone_channel_list": [64, 32, 16, 8],
        "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
        "fpn_hidden_size": 32,
    },
}


def _model_class(name: str) -> Any:
    import transformers  # it takes seconds, which a mistake in the input should not cost

    return {"sam": transformers.SamModel, "sam2": transformers.Sam2Model}[name]


def pretrained(name: str) -> Any:
    """Downloads the weights on first use."""
    return _model_class(name).from_pretrained(CHECKPOINTS[name]).eval()


def untrained(name: str, tiny: bool = True) -> Any:
    """Random weights, scaled so that the masks depend on the image and on the prompts."""
    kind = _model_class(name)
    options = {"vision_config": _TINY_ENCODERS[name], **_TINY_HEADS} if tiny else {}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = kind(kind.config_class(**options))
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=(2 / parameter[0].numel()) ** 0.5)
        for head in model.mask_decoder.output_hypernetworks_mlps:
            head.proj_out.weight *= 10  # logits as large as a trained model's
    return model.eval()
