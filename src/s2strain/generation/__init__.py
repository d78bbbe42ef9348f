"""From a batch of inputs to generated tokens: settings, prompts, search and the cache. Needs no trainer."""
