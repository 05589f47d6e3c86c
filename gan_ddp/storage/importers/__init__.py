"""Other trainers' checkpoints, as models of the zoo. No code from a file is ever run."""
