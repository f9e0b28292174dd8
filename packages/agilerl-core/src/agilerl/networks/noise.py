from agilerl.networks.encoder_head import draw_weight_noise, weight_noise_shape

__all__ = ["draw_weight_noise", "weight_noise_shape"]
