"""The data and options of a short fine-tuning run. Tests that share them share their shaders."""

RECORDS = [
    {
        "messages": [
            {"role": "user", "content": f"say {n}"},
            {"role": "assistant", "content": "the rain " * (n % 3 + 1)},
        ]
    }
    for n in range(20)
]
OPTIONS = {
    "device": "vulkan",
    "context": 64,
    "lora_rank": 4,
    "lora_modules": "attn_q,attn_v",
    "learning_rate": 0.02,
    "lr_scheduler": "cosine",
    "batch": 2,
    "checkpoint_save_steps": 2,
    "assistant_loss_only": True,
    "progress": False,
}
FLAGS = [
    *(
        f"--{name.replace('_', '-')}={value}"
        for name, value in OPTIONS.items()
        if not isinstance(value, bool)
    ),
    "--assistant-loss-only",
]
"""The same options for the command."""
