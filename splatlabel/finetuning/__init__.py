"""Fine-tuning PromptDA on the labels of a store."""
