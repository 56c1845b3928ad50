"""An objective with a column and an array of its own, and a batch source of the model's own answers."""

from dataclasses import replace

import numpy as np

import xlatune

NEW_TOKENS = 5


def scale_of(tokens):
    return 0.5 + np.asarray(tokens) % 3


class WeightColumn(xlatune.Encoder):
    columns = ("weight",)

    def finish(self, examples, cells, note):
        values = {"weight": float(cells["weight"])}
        return [replace(one, values=values, arrays={"scale": scale_of(one.tokens)}) for one in examples]


class Scaled(xlatune.Objective):
    """Each token's loss counts by its scale, and each example's by its weight."""

    encoder, token_arrays, example_values = WeightColumn, ("scale",), ("weight",)

    def normaliser(self, examples):
        return sum(one.values["weight"] for one in examples)

    def sums(self, model, batch):
        log_probs = model.log_probs(model.hidden(batch), batch)
        return {"loss": -(batch["weight"] * model.by_example(batch["scale"] * log_probs, batch)).sum()}


def next_place(place, answers):
    """It follows from what the model has said, so no step's number tells it."""
    return place + 1 + sum(map(sum, answers)) % 7


class OwnAnswers(xlatune.BatchSource):
    """Each step trains on the model's greedy answers to some of the data's prompts."""

    place = 0

    def steps(self, engine, done):
        data = self.data.as_read
        while True:
            asked = [data[(self.place + number) % len(data)] for number in range(self.examples_per_step)]
            prompts = [one.tokens[: one.loss_mask.argmax()].tolist() for one in asked]
            answers = engine.sample(prompts, xlatune.Sampling(NEW_TOKENS, stop_tokens=()))
            self.place, made = next_place(self.place, answers), []
            for one, prompt, answer in zip(asked, prompts, answers, strict=True):
                tokens = np.array(prompt + answer, np.int32)
                mask = np.arange(len(tokens)) >= len(prompt)
                made.append(xlatune.Example(tokens, mask, {"scale": scale_of(tokens)}, one.values))
            yield self.pack(made, engine)

    def state(self):
        return {"place": self.place}

    def load_state(self, state):
        self.place = state["place"]
