"""Settings: the model config, the train config and the data config. An unknown key is an error."""
