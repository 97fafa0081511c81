"""The tokenizer, chat template and instructions that the released models were trained with."""

from pathlib import Path

from transformers import AutoTokenizer, GenerationConfig, LlamaConfig, PreTrainedTokenizerBase

from transformers_vilamr import Prompts
from transformers_vilamr.errors import InputError

from .files import Repository

IMAGE_TOKEN = "<image>"
_END_OF_TURN = "<|eot_id|>"

RELEASED_PROMPTS = Prompts(
    strategy="cot",
    answer_in_words=False,
    reason_choice=(
        "First perform detailed reasoning based on the given context and then give the option's letter for the "
        "correct answer in the format 'ANSWER: X'."
    ),
    # The authors ask no open questions. This is their instruction without the options.
    reason_open=(
        "First perform detailed reasoning based on the given context and then give the correct answer in the format "
        "'ANSWER: X'."
    ),
    answer_prefix="\n###\nANSWER: ",
)


def load_tokenizer(repositories: list[Repository], text_config: LlamaConfig) -> PreTrainedTokenizerBase:
    """The first of the repositories' tokenizers, with an image token and the chat template of its family."""
    source = next((source for source in repositories if source.find("tokenizer_config.json")), repositories[-1])
    source.require("tokenizer_config.json")
    # Without its vocabulary file, a tokenizer loads all the same and knows three tokens.
    if not (source.find("tokenizer.json") or source.find("tokenizer.model")):
        raise InputError(f"{source} has no tokenizer.json or tokenizer.model. Copy it from the base language model.")
    tokenizer = AutoTokenizer.from_pretrained(
        source.name,
        config=text_config,  # Transformers cannot read the fork's own config.
        trust_remote_code=False,
        padding_side="left",  # The fork's is for training, and would spoil batched generation.
        clean_up_tokenization_spaces=False,
    )
    if len(tokenizer) > text_config.vocab_size:
        raise InputError(
            f"{source} has a tokenizer of {len(tokenizer)} tokens, but the model was trained with "
            f"{text_config.vocab_size}. Use the language model that it was trained on."
        )
    tokenizer.chat_template = Path(__file__).with_name(f"{_family(tokenizer, source)}.jinja").read_text("utf-8")
    tokenizer.add_special_tokens({"extra_special_tokens": [IMAGE_TOKEN]}, replace_extra_special_tokens=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.unk_token or tokenizer.eos_token
    return tokenizer


def _family(tokenizer: PreTrainedTokenizerBase, source: Repository) -> str:
    if _END_OF_TURN in tokenizer.get_added_vocab():
        return "llama3"
    if tokenizer.eos_token == "</s>" and tokenizer.tokenize("A")[0].startswith("▁"):
        return "vicuna"
    raise InputError(f"{source} has the tokenizer of neither Vicuna nor Llama 3. Only those two convert.")


def build_generation_config(tokenizer: PreTrainedTokenizerBase, text_config: LlamaConfig) -> GenerationConfig:
    """Greedy, as the authors evaluate. The sampling settings in a release are left over from its base."""
    configured = text_config.eos_token_id if isinstance(text_config.eos_token_id, list) else [text_config.eos_token_id]
    stop_ids = {*configured, tokenizer.eos_token_id, tokenizer.get_added_vocab().get(_END_OF_TURN)}
    return GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=sorted(stop_ids - {None}),
        pad_token_id=tokenizer.pad_token_id,
        # A generated placeholder would have no image behind it.
        suppress_tokens=[tokenizer.convert_tokens_to_ids(IMAGE_TOKEN)],
    )
