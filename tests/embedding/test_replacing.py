"""Replacing a model's modules, position weights, and one optimizer for all."""

import copy
import io

import pytest
import torch
from torch import nn

from recloom import train
from recloom.embedding import (
    SGD,
    Adagrad,
    CombinedOptimizer,
    EmbeddingCollection,
    RowwiseAdagrad,
    SparseBatch,
    Table,
    replace_embeddings,
)

pytestmark = pytest.mark.host_memory
IDS = torch.tensor([[0, 3, 3], [2, 0, 5]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.padded = nn.Embedding(9, 4), nn.Embedding(9, 4, padding_idx=0)
        self.frozen = nn.Embedding.from_pretrained(torch.randn(9, 4))
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(9, 4, mode=mode, include_last_offset=mode == "sum")
            for mode in ("mean", "sum")
        )
        self.kernels, self.head = self.words, nn.Linear(4, 4)
        nn.init.ones_(self.padded.weight)

    def forward(self, ids):
        flat, starts = ids.flatten(), torch.tensor([0, 2, 6])
        vectors = (self.words(ids) + self.padded(ids) * self.frozen(ids.int())).sum(1)
        vectors = vectors + self.bags[0](ids) + self.bags[0](flat, starts[:2])
        vectors = vectors + self.bags[1](flat, starts, flat * 0.3) + self.kernels(ids[0, 1])
        return (self.head(vectors) @ self.words.weight.T).tanh()


def fit(model, optimizer, run=None, batch=IDS):
    for _ in range(3):
        optimizer.zero_grad()
        (model if run is None else run)(batch).sin().sum().backward()
        optimizer.step()
    return model.state_dict()


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return model


@pytest.mark.parametrize("change", [lambda x: x, copy.deepcopy, saved_and_loaded, assigned])
def test_a_replaced_model_trains_as_it_did(change):
    before = Model()
    after = change(replace_embeddings(replace_embeddings(copy.deepcopy(before))))
    assert [*after.state_dict()] == [*before.state_dict()]
    assert [*dict(after.named_parameters())] == [*dict(before.named_parameters())]
    both = CombinedOptimizer(
        torch.optim.Adagrad(after.parameters(), 0.1, eps=1), Adagrad(after, 0.1, eps=1)
    )
    expected = fit(before, torch.optim.Adagrad(before.parameters(), 0.1, eps=1))
    torch.testing.assert_close(fit(after, both), expected)
    assert all(x.weight.grad is None for x in (after.words, after.padded, *after.bags))


@pytest.mark.cpu_kernels
def test_a_replaced_model_compiles():
    before = Model()
    after = replace_embeddings(copy.deepcopy(before))
    both = CombinedOptimizer([torch.optim.SGD(after.parameters(), 0.01), SGD(after, 0.01)])
    run = torch.compile(after, backend="aot_eager", fullgraph=True)
    expected = fit(before, torch.optim.SGD(before.parameters(), 0.01))
    torch.testing.assert_close(fit(after, both, run), expected)


def test_what_cannot_be_replaced_is_named_and_left():
    class Scaled(nn.Embedding):
        pass

    modules = {
        "normed": nn.Embedding(3, 2, max_norm=1),
        "padded": nn.EmbeddingBag(3, 2, padding_idx=0),
        "highest": nn.EmbeddingBag(3, 2, mode="max"),
        "doubles": nn.Embedding(3, 2).double(),
        "tied": nn.Embedding(3, 2),
        "own": Scaled(3, 2),
    }
    model = nn.ModuleDict({**modules, "head": nn.Linear(2, 3), "_odd": nn.Embedding(3, 2)})
    model["head"].weight = model["tied"].weight
    with pytest.warns(UserWarning, match=".*".join(modules)):
        replace_embeddings(model)
    assert [name for name, x in model.items() if hasattr(x, "operator")] == ["_odd"]
    with pytest.raises(RuntimeError, match=r"'/_odd' got a gradient.*CombinedOptimizer"):
        model["_odd"](torch.tensor([1])).sum().backward()


def test_a_replaced_module_follows_to_and_to_empty():
    module = replace_embeddings(nn.Embedding(5, 2, device="meta")).to_empty(device="cpu")
    module.reset_parameters()
    assert torch.equal(module.bfloat16()(IDS % 5), module.weight[IDS % 5])


def test_the_trainer_takes_both_apart_and_resumes(tmp_path):
    def run(folder, epochs):
        torch.manual_seed(0)
        model = replace_embeddings(Model())
        both = CombinedOptimizer(torch.optim.Adam(model.parameters()), RowwiseAdagrad(model))
        hooks = [train.Checkpoint(tmp_path / folder)]
        trainer = train.Trainer(model, lambda m, x: m(x).sum(), both, hooks=hooks, clip_norm=1)
        trainer.fit([IDS] * 2, epochs=epochs, resume=True)
        return model.state_dict()

    run("a", 1)
    torch.testing.assert_close(run("a", 2), run("b", 2), rtol=0, atol=0)


@pytest.mark.cpu_kernels
@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_schedules_and_resumes(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, replaced):
            super().__init__()
            torch.manual_seed(0)
            self.model, self.replaced = (
                replace_embeddings(Model()) if replaced else Model(),
                replaced,
            )

        def training_step(self, batch):
            return self.model(batch).sin().sum()

        def configure_optimizers(self):
            optimizer = torch.optim.Adagrad(self.parameters(), 0.1, eps=1)
            if self.replaced:
                optimizer = CombinedOptimizer(optimizer, Adagrad(self, 0.1, eps=1))
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def run(replaced, epochs, checkpoint=None):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, accumulate_grad_batches=2, **quiet
        )
        batches = torch.utils.data.DataLoader([IDS, IDS + 1] * 2, None)
        trainer.fit(module := Module(replaced), batches, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        return module.state_dict()

    run(True, 1)
    torch.testing.assert_close(run(True, 3, tmp_path / "a.ckpt"), run(False, 3))


@pytest.mark.parametrize("sizes", [(2, 2), (1, 3)])
def test_position_weights_are_those_of_each_ids_place(sizes):
    bags = [[1, 2, 3, 4], [], [5], [6, 7]]
    lists = {"a": bags[: sizes[0]], "b": bags[sizes[0] :], "c": [[8]] * sizes[1]}
    features = dict.fromkeys("abc", "t")
    with torch.device("meta"):
        own = EmbeddingCollection([Table("t", 9, 2)], features, position_weights={"b": 2, "a": 3})
    own.to_empty(device="cpu").reset_parameters()
    assert own.position_weights.weight.tolist() == [1] * 5
    nn.init.normal_(own.position_weights.weight)
    table, outputs = own.weight("t").requires_grad_(False), own(SparseBatch.from_lists(lists))
    for name in "ab":
        places = own.position_weights[name]
        terms = [
            [table[x] * places[min(i, len(places) - 1)] for i, x in enumerate(bag)]
            for bag in lists[name]
        ]
        expected = torch.stack([sum(bag, torch.zeros(2)) for bag in terms])
        torch.testing.assert_close(outputs[name], expected)
        gradients = (
            torch.autograd.grad(x.square().sum(), own.position_weights.weight, retain_graph=True)
            for x in (outputs[name], expected)
        )
        torch.testing.assert_close(*gradients)
    assert torch.equal(outputs["c"][0], table[8])
