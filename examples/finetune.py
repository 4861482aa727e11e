"""Fine-tunes a pretrained language model from a YAML file, and prints the held-out loss."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from optim_factory import explain, load_config
from optim_factory.integrations.transformers import ConfiguredTrainer

CONFIG = Path(__file__).parent / "configs" / "finetune.yaml"
CONTEXT = 64
HELD_OUT = 32


def split(text, tokenizer):
    """Windows of `CONTEXT` tokens to train on, and those at the end of the text to hold out."""
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    windows = [{"input_ids": w, "labels": w} for w in tokens.split(CONTEXT) if len(w) == CONTEXT]
    if len(windows) < 2 * HELD_OUT:
        raise ValueError(f"The text has {len(tokens)} tokens, and needs {2 * HELD_OUT * CONTEXT}.")
    return windows[:-HELD_OUT], windows[-HELD_OUT:]


def language_reference():
    """What `help()` shows. Topics quote each other, so each paragraph is kept once."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as optimizer.optimizer_type=adamw")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--seed", type=int, help="of the data's order and dropout")
    parser.add_argument("--out", type=Path, default=Path("out/finetune"))
    args = parser.parse_intermixed_args(argv)
    try:
        seed = [] if args.seed is None else [f"seed={args.seed}"]
        cfg = load_config(args.config, overrides=[*args.overrides, *seed])
        text = args.text.read_text(encoding="utf-8") if args.text else language_reference()
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        train_set, held_out = split(text, tokenizer)
        dtype = getattr(torch, args.dtype)  # transformers 4.49 knows only `torch_dtype`.
        model = AutoModelForCausalLM.from_pretrained(args.model, torch_dtype=dtype)
        print(explain(model, cfg))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")

    training = TrainingArguments(
        output_dir=str(args.out),
        max_steps=cfg.scheduler.num_training_steps or -1,
        num_train_epochs=cfg.num_epoch,
        per_device_train_batch_size=cfg.batch_size_per_gpu,
        gradient_accumulation_steps=cfg.gradient_accumulation_steps,
        seed=cfg.seed,
        logging_steps=5,
        save_strategy="no",
        use_cpu=not torch.accelerator.is_available(),
    )
    trainer = ConfiguredTrainer(
        model,
        training,
        train_dataset=train_set,
        eval_dataset=held_out,
        processing_class=tokenizer,
        data_collator=torch.utils.data.default_collate,
        optim_config=cfg,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if kernels := getattr(trainer.optimizer.optimizer, "kernels", None):  # Only a rule has them.
        print(f"Kernels: {kernels}")
    print(f"Held-out loss: {before:.3f} -> {after:.3f}. Saved the model in {args.out}")


if __name__ == "__main__":
    main()
