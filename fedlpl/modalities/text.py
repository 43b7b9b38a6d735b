"""Texts, as rows of token ids that are padded at the end."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedlpl.common.arrays import Ints
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.split import Split
from fedlpl.data.vocabulary import BytePairs, TextEncoding, Vocabulary, tokenized
from fedlpl.errors import InputError
from fedlpl.modalities.base import AnyEncoding, Modality, Paired, paired
from fedlpl.modalities.spaces import Tokens, rouge_l, rouge_n
from fedlpl.models.network import Records
from fedlpl.models.pretrained import config_in, folder_of, is_pretrained, padding_of, tokenizer_in
from fedlpl.results.benchmark import Pairs, TextPair

MAX_TOKENS = 256
_TOKENS_SHOWN = 100


class TextModality(Modality[Tokens]):
    """Texts, scored by ROUGE and by the tokens that were found."""

    rounds = 50
    bench_trials = 5
    headline = "rouge_l"

    def encoded(
        self, dataset: Dataset, inputs: Sequence[str], split: Split, study: Study
    ) -> tuple[Tensor, TextEncoding]:
        """Tokenize by the attacker's vocabulary, since one of the clients' would give them away."""
        assert dataset.texts is not None
        texts, most = tuple(dataset.texts), study.max_tokens or MAX_TOKENS
        if is_pretrained(study.model):
            rows, encoding = tokenized(texts, _Pretrained(folder_of(str(study.model))), most)
        else:
            rows, encoding = _learned(texts, tuple(dataset.texts[split.attacker]), most)
        return torch.from_numpy(rows), encoding

    def stored(self, encoding: AnyEncoding) -> dict[str, Any]:
        """A pretrained model's tokenizer is not stored: it comes with the model."""
        assert isinstance(encoding, TextEncoding)
        known = encoding.vocabulary
        return vars(encoding) | {"vocabulary": known.merges if isinstance(known, BytePairs) else []}

    def restored(self, stored: Any, study: Study) -> TextEncoding:
        if is_pretrained(study.model):
            vocabulary: Vocabulary = _Pretrained(folder_of(str(study.model)))
        else:
            vocabulary = BytePairs.of_merges(stored["vocabulary"])
        return TextEncoding(**stored | {"vocabulary": vocabulary})

    def vocabulary_size(self, encoding: AnyEncoding) -> int:
        assert isinstance(encoding, TextEncoding)
        return encoding.vocabulary.size

    def notices(self, dataset: Dataset, encoding: AnyEncoding) -> Iterator[str]:
        assert isinstance(encoding, TextEncoding)
        of_all = f"of the {len(dataset):,} texts"
        if encoding.truncated:
            more = encoding.length != encoding.vocabulary.longest
            yield (
                f"{encoding.truncated:,} {of_all} are cut to their first {encoding.length:,} "
                "tokens, and the rest of each is neither trained on nor attacked; "
                + ("raise --max-tokens to keep more" if more else "the model takes no more")
            )
        if encoding.empty:
            yield f"{encoding.empty:,} {of_all} are empty, and are trained on as they are"

    def planted(self, inputs: Tensor, holds: Tensor) -> Tensor:
        """Return the texts with one run of rare tokens, or another, as their first third."""
        # Padding is never followed by another token.
        followed = inputs[:, :-1] != inputs[:, 1:]
        tokens, uses = inputs[:, :-1][followed].unique(return_counts=True)
        rarest = tokens[uses.argsort(stable=True)] if len(tokens) > 1 else torch.tensor([1, 2])
        length = int(followed.sum(dim=1).median()) // 3 + 1
        places = 2 * (torch.arange(length) % (len(rarest) // 2)) + holds.long()[:, None]
        return torch.cat([rarest[places], inputs[:, length:]], dim=1)

    def space(self, encoding: AnyEncoding, auxiliary: Records, device: torch.device) -> Tokens:
        """Return the valid texts. With no vocabulary of ours, padding is what most end in."""
        length = auxiliary.inputs.shape[1]
        if isinstance(encoding, TextEncoding):
            known = encoding.vocabulary
            return Tokens(length, known.size, known.padding, known.special, device)
        ends = auxiliary.inputs[:, -1].long()
        last = int(ends.mode().values)
        pads = 2 * int((auxiliary.inputs[:, -2:] == last).all(dim=1).sum()) > int(
            (ends == last).sum()
        )
        return Tokens(length, None, last, [last] if pads else [-1], device)

    def recovery(
        self, space: Tokens, pairs: Paired, columns: Mapping[str, int]
    ) -> dict[str, Tensor]:
        true, guessed = space.distinct(pairs.true), space.distinct(pairs.guessed)
        right = torch.isin(guessed, true).sum()
        scores = {"token_f1": (2 * right + 1e-9) / (len(true) + len(guessed) + 1e-9)}
        if pairs.pooled:  # its rows are sets, so they are scored with no regard to order
            bags = paired(space, pairs.true, pairs.guessed)
            f1 = 1 - space.costs(bags.true, bags.guessed).diagonal()
            return scores | {"bag_f1": f1, "exact_bags": f1 > 1 - 1e-6}
        texts = list(zip(space.lists(pairs.true), space.lists(pairs.guessed), strict=True))
        return {
            "rouge_l": torch.tensor([rouge_l(*pair) for pair in texts]),
            "exact_texts": torch.tensor([ours == theirs for ours, theirs in texts]),
            "rouge_1": torch.tensor([rouge_n(*pair, 1) for pair in texts]),
            "rouge_2": torch.tensor([rouge_n(*pair, 2) for pair in texts]),
        } | scores

    def example(self, space: Tokens, encoding: AnyEncoding, pairs: Paired) -> Pairs:
        def text(tokens: Sequence[int]) -> str:
            if isinstance(encoding, TextEncoding):
                return encoding.vocabulary.text(tokens)
            return " ".join(map(str, tokens))

        def rarest(records: Tensor) -> str:
            """Vocabularies put rare tokens last."""
            tokens = space.distinct(records).flip(0)[:_TOKENS_SHOWN].tolist()
            return " · ".join(text([token]).strip() for token in tokens)

        if pairs.pooled:
            shown = TextPair(
                true=rarest(pairs.true), recovered=rarest(pairs.guessed), ordered=False
            )
            return Pairs(texts=[shown])
        texts = zip(*map(space.lists, pairs.shown), strict=True)
        return Pairs(texts=[TextPair(true=text(a), recovered=text(b)) for a, b in texts])


@functools.lru_cache(maxsize=1)  # a benchmark prepares each of its cases
def _learned(texts: Sequence[str], public: Sequence[str], most: int) -> tuple[Ints, TextEncoding]:
    return tokenized(texts, BytePairs(public), most)


class _Pretrained(Vocabulary):
    """The tokenizer of a pretrained model."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer, config = tokenizer_in(folder), config_in(folder)
        self.size, self.padding = len(self._tokenizer), padding_of(self._tokenizer)
        if self.size > config.vocab_size:
            raise InputError(
                f"--model: the tokenizer in {folder} has {self.size:,} tokens, and the model only "
                f"{config.vocab_size:,}; save the two together"
            )
        # An unknown word is part of the text, and the marks around a text are not.
        marks = {*self._tokenizer.all_special_ids} - {self._tokenizer.unk_token_id}
        self.special = tuple(sorted({self.padding, *marks}))
        positions = getattr(config, "max_position_embeddings", None)
        self.longest = min(filter(None, (positions, self._tokenizer.model_max_length)))

    def tokens(self, texts: Sequence[str], most: int) -> list[list[int]]:
        if not texts:
            return []
        encoded = self._tokenizer([*texts], truncation=True, max_length=most)
        tokens: list[list[int]] = encoded["input_ids"]
        return tokens

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode([*tokens]))
