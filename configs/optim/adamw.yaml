name: adamw
