"""NeuralUCB and NeuralTS, with what an agent remembers and how sure it is."""
