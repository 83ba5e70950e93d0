"""The published S-Prompts methods, `s-iprompts` and `s-liprompts`, which run the backbone twice."""
