"""OpenAI's routes for embeddings, completions and chat, and the usual one for reranking."""
