"""timm's private names."""

# In every call, `create_model` asks this global of its module for the function that builds the model.
FACTORY, BUILDER_LOOKUP = "timm.models._factory", "model_entrypoint"
