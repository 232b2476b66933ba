"""vLLM's configuration and loaders in this process, with no engine around them."""

import contextlib
import tempfile

import torch


def configured(folder, settings=None, lora=None, **model):
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    options = {"quantization": "nibble_moe", "skip_tokenizer_init": True} | model
    return VllmConfig(
        model_config=ModelConfig(str(folder), **options),
        device_config=DeviceConfig("cpu"),
        lora_config=lora,
        additional_config={"nibble_moe": settings or {}},
    )


@contextlib.contextmanager
def one_rank(config):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, backend="gloo")
        distributed.initialize_model_parallel(1, backend="gloo")
        try:
            with set_default_torch_dtype(config.model_config.dtype):
                yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def made(config, kind=None):
    from vllm.model_executor.model_loader.utils import initialize_model

    return initialize_model(config, model_class=kind)


def fill(model, config):
    from vllm.model_executor.model_loader import get_model_loader

    get_model_loader(config.load_config).load_weights(model, config.model_config)


def load(model, config):
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    fill(model, config)
    process_weights_after_loading(model, config.model_config, torch.device("cpu"))
