"""AgileRL's long API, as adapters: gyms, padded tensors and the `finetune_llm_*` loops.

Nothing else in this package imports it. `plugin` maps the manual's import paths to it.
"""
