"""A tiny Parakeet with random weights and the real vocabulary, and transformers as the reference for any Parakeet."""

import shutil

import torch
import transformers

from ray_omni.loading.checkpoint import Checkpoint

PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
BLANK = 8192


def write_parakeet(folder):
    """Unlike the published one, it has biases and a scaled input, as NVIDIA's other checkpoints do."""
    encoder = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_mel_bins": 128}
    encoder |= {"num_attention_heads": 2, "num_key_value_heads": 2, "subsampling_conv_channels": 8}
    encoder |= {"attention_bias": True, "convolution_bias": True, "scale_input": True}
    config = transformers.ParakeetTDTConfig(encoder_config=encoder, decoder_hidden_size=24)
    torch.manual_seed(0)
    model = transformers.ParakeetForTDT(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var") or ("norm" in name and name.endswith("weight")):
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point():
                tensor.normal_(0, 0.25)
        # Without its mean, each logit depends on the sound and on what has been written. So no token always wins.
        frames = model.eval().get_audio_features(torch.randn(1, 800, 128)).pooler_output
        model.encoder_projector.bias -= frames.mean((0, 1))
        for tensor in model.encoder_projector.parameters():
            tensor /= frames.std(1).mean()
        frames = model.get_audio_features(torch.randn(1, 800, 128)).pooler_output
        joined = (frames + model.decoder(torch.randint(BLANK, frames.shape[:2]))).relu()
        model.joint.head.bias -= model.joint.head(joined).mean((0, 1))
        # It also writes blanks, but no control token. It never stays on a frame, where transformers can loop.
        model.joint.head.bias[BLANK] += 2.5
        model.joint.head.bias[:274] -= 100
        model.joint.head.bias[BLANK + 1] -= 100
    model.save_pretrained(folder)
    for name in "generation_config.json", "processor_config.json", "tokenizer.json", "tokenizer_config.json":
        shutil.copy(Checkpoint(PARAKEET).path(name), folder)
    return folder


def reference(model):
    """A function from samples at 16 kHz to the tokens that transformers writes, and the second at which each starts."""
    extractor = transformers.ParakeetFeatureExtractor.from_pretrained(model)
    network = transformers.ParakeetForTDT.from_pretrained(model).eval()

    @torch.inference_mode()
    def transcribe(samples):
        made = network.generate(**extractor(samples, sampling_rate=16_000, return_tensors="pt"), max_new_tokens=2000)
        frames = (made.durations.cumsum(1) - made.durations)[0]
        is_written = made.sequences[0] != BLANK
        return made.sequences[0, is_written].tolist(), (frames[is_written] * 0.08).tolist()

    return transcribe
