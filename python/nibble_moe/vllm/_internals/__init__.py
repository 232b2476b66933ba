"""All that knows vLLM's internals. No other module of the package imports vLLM."""
