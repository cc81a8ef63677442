"""Loading and running a frozen Hugging Face text encoder."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_hexdigest

from relflow.errors import import_extra

type Pooling = Literal["mean", "cls", "max", "lasttoken", "pooler"]

# Each encoder caches the vectors of this many strings, and evicts the least recently used.
CACHE_SIZE = 100_000
# The flags of a Sentence Transformers pooling configuration.
POOLING_FLAGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_lasttoken": "lasttoken",
}
# Its tokens show a tokenizer's handling of case, accents, scripts, spaces and digits, however its files spell that.
TOKENIZER_PROBE = " Hello, WORLD!  Café naïve Straße ﬁne 北京大学 Привет don't 12,345.67\ttab\nline 🙂"
TRUNCATED_PROBE_LENGTH = 8


@dataclass(frozen=True)
class EmbeddingSettings:
    """How a string becomes one vector."""

    pooling: Pooling = "mean"
    normalize: bool = False
    prefix: str = ""
    lowercase: bool = False


class TextEncoder:
    def __init__(self, name: str, revision: str | None) -> None:
        transformers = import_extra("transformers", "text")
        options = {"revision": revision, "trust_remote_code": False}
        with torch.random.fork_rng(devices=[]):
            network, report = transformers.AutoModel.from_pretrained(
                name, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **options
            )
        self.network = network.get_encoder() if network.config.is_encoder_decoder else network
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right", **options)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        # Missing weights are initialized at random. Many checkpoints lack the pooler, which is seldom used.
        if missing := [key for key in report["missing_keys"] if "pooler" not in key]:
            raise ValueError(f"Its weights lack {min(missing)}.")
        weights = {key: weight for key, weight in network.named_parameters() if key not in report["missing_keys"]}
        self.has_pooler = any("pooler" in key for key in weights)
        digest = xxh3_128(repr(sorted(self.tokenizer.get_vocab().items())).encode())
        for key in sorted(weights):
            digest.update(weights[key].detach().flatten().numpy().data)
        self.fingerprint = digest.hexdigest()
        probes = [
            self.tokenizer(TOKENIZER_PROBE, truncation=True, max_length=length)["input_ids"]
            for length in (TRUNCATED_PROBE_LENGTH, 8 * len(TOKENIZER_PROBE))
        ]
        self.tokenizer_fingerprint = xxh3_128_hexdigest(repr((probes, int(self.tokenizer.model_max_length))).encode())
        self.cache: OrderedDict[tuple[bytes, int, EmbeddingSettings], np.ndarray] = OrderedDict()
        self.lock = threading.Lock()  # A tokenizer is not thread-safe.

    def embed_strings(
        self, strings: list[str], settings: EmbeddingSettings, max_length: int, batch_size: int
    ) -> np.ndarray:
        """Return the vectors [N, K] of distinct strings."""
        keys = {text: (xxh3_128_digest(text.encode()), max_length, settings) for text in strings}
        with self.lock:
            # Sorting by length minimizes padding.
            uncached = sorted((text for text in strings if keys[text] not in self.cache), key=len)
            for start in range(0, len(uncached), batch_size):
                batch = uncached[start : start + batch_size]
                for text, vector in zip(batch, self.embed_batch(batch, settings, max_length), strict=True):
                    self.cache[keys[text]] = vector.copy()
            for key in keys.values():
                self.cache.move_to_end(key)
            vectors = np.stack([self.cache[key] for key in keys.values()])
            while len(self.cache) > CACHE_SIZE:
                self.cache.popitem(last=False)
        return vectors

    @torch.inference_mode()
    def embed_batch(self, strings: list[str], settings: EmbeddingSettings, max_length: int) -> np.ndarray:
        strings = [settings.prefix + text for text in strings]
        strings = [text.lower() for text in strings] if settings.lowercase else strings
        limit = min(max_length, self.tokenizer.model_max_length)
        tokens = self.tokenizer(strings, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        output, mask = self.network(**tokens), tokens["attention_mask"][..., None]
        hidden = output.last_hidden_state
        match settings.pooling:
            case "mean":
                vectors = (hidden * mask).sum(1) / mask.sum(1).clamp(min=1)
            case "cls":
                vectors = hidden[:, 0]
            case "max":
                vectors = hidden.masked_fill(mask == 0, -torch.inf).amax(1)
            case "lasttoken":
                vectors = hidden[torch.arange(len(hidden)), mask.sum((1, 2)) - 1]
            case "pooler":
                vectors = output.pooler_output
        return np.asarray(F.normalize(vectors, dim=1) if settings.normalize else vectors)


load_encoder = lru_cache(maxsize=8)(TextEncoder)


@lru_cache(maxsize=64)
def resolve_revision(name: str) -> str:
    """Return the commit of a hub repository's main branch, which names the directory of its cached files."""
    return Path(import_extra("huggingface_hub", "text").hf_hub_download(name, "config.json")).parent.name


def read_config_file(name: str, revision: str | None, filename: str) -> Any:
    """Return a JSON file of a directory or, given a `revision`, of a hub repository. None if there is no such file."""
    path = Path(name, filename)
    if revision is not None:
        hub = import_extra("huggingface_hub", "text")
        try:
            path = Path(hub.hf_hub_download(name, filename, revision=revision))
        except hub.errors.EntryNotFoundError:
            return None
    return json.loads(path.read_bytes()) if path.is_file() else None


def read_embedding_settings(name: str, revision: str | None, pooling: Pooling | None) -> EmbeddingSettings:
    """Read an encoder's Sentence Transformers configuration, if it has one. `pooling` overrides it."""
    modules = read_config_file(name, revision, "modules.json") or []
    directories = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if not directories:
        return EmbeddingSettings(pooling or "mean")
    if pooling is None:
        config = read_config_file(name, revision, f"{directories.get('Pooling', '1_Pooling')}/config.json") or {}
        flags = [flag for flag, is_set in config.items() if flag.startswith("pooling_mode_") and is_set]
        mode = config.get("pooling_mode") or "+".join(POOLING_FLAGS.get(flag, flag) for flag in flags) or "mean"
        if mode not in POOLING_FLAGS.values():
            raise ValueError(f"Its pooling mode {mode!r} is not supported. Set encoder_pooling.")
        pooling = mode  # type: ignore[assignment]
    prompts = read_config_file(name, revision, "config_sentence_transformers.json") or {}
    return EmbeddingSettings(
        pooling=pooling or "mean",
        normalize="Normalize" in directories,
        prefix=(prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), ""),
        lowercase=(read_config_file(name, revision, "sentence_bert_config.json") or {}).get("do_lower_case", False),
    )
