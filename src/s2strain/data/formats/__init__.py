"""How rows become a model's inputs: as text, as a chat, or as speech."""
