"""Prints a weight after each step of block momentum, and after a checkpoint within a block."""

import tempfile

import numpy as np

import graphkit as C

w, x = C.parameter(1), C.input_variable(1)
learner = C.momentum_sgd([w], C.learning_parameter_schedule_per_sample(0.1), 0.5, False)
trainer = C.Trainer(None, w * x, [C.distributed.block_momentum_distributed_learner(learner, 4, 8)])
with C.debugging.use_backend("reference"), tempfile.TemporaryDirectory() as folder:
    for _ in range(5):
        trainer.train_minibatch({x: np.ones((3, 1), np.float32)})
        print(w.value[0])
    trainer.save_checkpoint(f"{folder}/model")
    print(w.value[0])
