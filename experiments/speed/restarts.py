"""TabLeak's 30 restarts as one computation, against a loop over them. CPU time, one thread.

python experiments/speed/restarts.py

Two loops are timed: the same code on one restart at a time, and the usual way to write one restart,
with autograd's double backward and torch.optim.Adam.
"""

import time
from functools import partial

import numpy as np
import torch
from torch.nn.functional import cosine_similarity, cross_entropy, one_hot

from fedlpl import Study
from fedlpl.attacks.matching import GradientMatcher, signed_adam
from fedlpl.attacks.reconstruction.tableak import TabLeak
from fedlpl.core import Question
from fedlpl.games.messages import Reconstruction
from fedlpl.modalities.spaces import MAX_LOGIT
from fedlpl.models.network import flatten
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.live import Frozen

ATTACK, STEPS, REPEATS = TabLeak(), 20, 3


def ours(known, message, labels, starts):
    matcher = GradientMatcher(known.client, message, known.recipe)
    targets = one_hot(labels, known.classes).float().expand(len(starts), -1, -1)

    def loss(free):
        return matcher.cosine(known.space.relaxed(free), targets)

    return signed_adam(loss, starts, STEPS, ATTACK.rate, (-MAX_LOGIT, MAX_LOGIT)).losses


def looped(known, message, labels, starts):
    return torch.cat([ours(known, message, labels, start) for start in starts.split(1)])


def usual(known, message, labels, starts):
    losses, weights = [], list(known.model.parameters())
    for start in starts:
        free = start.clone().requires_grad_()
        optimizer = torch.optim.Adam([free], ATTACK.rate)
        for _ in range(STEPS + 1):
            task = cross_entropy(known.model(known.space.relaxed(free)), labels)
            gradient = flatten(torch.autograd.grad(task, weights, create_graph=True))
            loss = 1 - cosine_similarity(gradient, message, dim=0)
            free.grad = torch.autograd.grad(loss, free)[0].sign()
            optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def timed(work):
    started = time.process_time()
    losses = work()
    return (time.process_time() - started) * 1000 / (STEPS + 1), float(losses.mean())


def main():
    torch.set_num_threads(1)
    print("batch  ms a step: batched, loop, usual loop   times as fast   mean loss reached")
    for size in (1, 8, 32):
        study = Study(batch_size=size, sensitive="none", game="natural", defense="none")
        scenario = prepare(study.model_copy(update={"device": "cpu"}))
        source = Frozen(scenario, Question(Reconstruction(trials=range(1)), ATTACK))
        views, known = list(source.rounds()), source.knowledge.before_training
        rows = source.truth.rows(views[0], views[0].clients[0])
        starts = 2 * torch.rand(ATTACK.restarts, size, *known.space.shape) - 1
        given = known, views[0].messages[0], scenario.data.records.labels[rows], starts
        ways = [partial(way, *given) for way in (ours, looped, usual)]
        times, losses = np.median([[timed(way) for way in ways] for _ in range(REPEATS)], axis=0).T
        print(f"{size:5}  {times.round(1)}  {(times[1:] / times[0]).round(1)}  {losses.round(3)}")


if __name__ == "__main__":
    main()
