from agilerl.compat.specs import TrainingManifest as TrainingManifest
