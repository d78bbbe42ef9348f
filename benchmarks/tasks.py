"""The kinds of model that generation.py times: their rows, and how stock and CTranslate2 are asked to generate."""

import io
import subprocess
import wave

import common
import numpy as np
import torch
import transformers as hf


class Seq2Seq:
    stock = hf.Seq2SeqTrainer

    def __init__(self, options):
        self.options = options
        self.tokenizer = common.load_tokenizer(options.model)
        self.collator = hf.DataCollatorForSeq2Seq(self.tokenizer)
        self.generation = {"num_beams": options.beams, "max_length": options.max_target}
        self.sampling = {}
        if options.sample:
            self.generation |= {"do_sample": True, "top_k": 50, "temperature": 0.7}
            self.sampling = {"sampling_topk": 50, "sampling_temperature": 0.7}

    def model(self):
        model = common.load_model(self.options.model)
        if self.options.model in common.SHAPES:
            return common.make_count_down(model)
        return model

    def rows(self):
        return common.load_rows(self.options, self.tokenizer)

    def without_labels(self, row):
        return {name: ids for name, ids in row.items() if name != "labels"}

    def ctranslate2(self, library, folder, config, **device):
        """A function from rows and a batch size to token ids."""
        translator = library.Translator(folder, **device)

        def generate(rows, batch):
            results = translator.translate_batch(
                [self.tokenizer.convert_ids_to_tokens(row["input_ids"]) for row in rows],
                max_batch_size=batch,
                beam_size=self.options.beams,
                max_input_length=0,
                max_decoding_length=self.options.max_target - 1,
                min_decoding_length=max((config.min_length or 0) - 1, 0),
                no_repeat_ngram_size=config.no_repeat_ngram_size or 0,
                length_penalty=1 if config.length_penalty is None else config.length_penalty,
                **self.sampling,
            )
            return [self.tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

        return generate


def prompt_of(row):
    return row["input_ids"][: row["labels"].count(-100)]


class FromPrompts(hf.Seq2SeqTrainer):
    """Stock would generate from prompt and answer together, so users write this."""

    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        loss, _, _ = super().prediction_step(model, inputs, prediction_loss_only=True)
        asked = (inputs["labels"] != -100).cumsum(1) == 0
        prompts = [{"input_ids": ids[kept].tolist()} for ids, kept in zip(inputs["input_ids"], asked, strict=True)]
        batch = self.processing_class.pad(prompts, padding_side="left", return_tensors="pt").to(model.device)
        return loss, model.generate(**batch, **self._gen_kwargs)[:, batch["input_ids"].shape[1] :], inputs["labels"]


class Chat(Seq2Seq):
    """Each source is to be reworded, and stands in for its own answer."""

    stock = FromPrompts

    def __init__(self, options):
        super().__init__(options)
        self.generation["max_new_tokens"] = self.generation.pop("max_length")

    def model(self):
        return hf.AutoModelForCausalLM.from_pretrained(self.options.model, dtype="float32")

    def rows(self):
        rows = []
        sources = [pair["source"] for pair in common.load_pairs(self.options)]
        for source in sources:
            question = [{"role": "user", "content": f"Reword this sentence: {source}"}]
            prompt = self.tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
            answer = self.tokenizer(source + self.tokenizer.eos_token, add_special_tokens=False)["input_ids"]
            ids = prompt + answer
            rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(prompt) + answer})
        return rows, sources

    def without_labels(self, row):
        return {"input_ids": prompt_of(row)}

    def ctranslate2(self, library, folder, config, **device):
        generator = library.Generator(folder, **device)

        def generate(rows, batch):
            results = generator.generate_batch(
                [self.tokenizer.convert_ids_to_tokens(prompt_of(row)) for row in rows],
                max_batch_size=batch,
                beam_size=self.options.beams,
                max_length=self.options.max_target,
                include_prompt_in_result=False,
                **self.sampling,
            )
            return [result.sequences_ids[0] for result in results]

        return generate


def spoken(text):
    with wave.open(io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", "--", text]))) as sound:
        samples = np.frombuffer(sound.readframes(30 * sound.getframerate()), np.int16) / 2**15
        return np.interp(np.arange(0, len(samples), sound.getframerate() / 16000), np.arange(len(samples)), samples)


class Speech(Seq2Seq):
    """espeak-ng reads each source aloud."""

    def __init__(self, options):
        super().__init__(options)
        self.collator = self.collate
        if options.language:
            self.generation["language"] = options.language

    def model(self):
        return hf.AutoModelForSpeechSeq2Seq.from_pretrained(self.options.model)

    def rows(self):
        features = hf.AutoFeatureExtractor.from_pretrained(self.options.model)
        self.tokenizer.set_prefix_tokens(language="en", task="transcribe")
        sources = [pair["source"] for pair in common.load_pairs(self.options)]
        sounds = (
            features(spoken(text), sampling_rate=16000, return_tensors="pt").input_features[0] for text in sources
        )
        labels = (self.tokenizer(text).input_ids[1:] for text in sources)
        return [{"input_features": sound, "labels": ids} for sound, ids in zip(sounds, labels, strict=True)], sources

    @staticmethod
    def collate(rows):
        batch = {"input_features": torch.stack([row["input_features"] for row in rows])}
        if "labels" in rows[0]:
            batch["labels"] = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["labels"]) for row in rows], True, -100)
        return batch

    def ctranslate2(self, library, folder, config, **device):
        whisper = library.models.Whisper(folder, **device)

        def generate(rows, batch):
            found = []
            for start in range(0, len(rows), batch):
                sound = self.collate(rows[start : start + batch])["input_features"].numpy()
                encoded = whisper.encode(library.StorageView.from_array(sound))
                language = self.options.language
                named = [f"<|{language}|>"] * len(sound) if language else None
                languages = named or [best[0][0] for best in whisper.detect_language(encoded)]
                prompts = [["<|startoftranscript|>", own, "<|transcribe|>", "<|notimestamps|>"] for own in languages]
                # It generates at most half of max_length.
                limits = {"beam_size": self.options.beams, "max_length": 2 * self.options.max_target}
                found += [result.sequences_ids[0] for result in whisper.generate(encoded, prompts, **limits)]
            return found

        return generate


TASKS = {"seq2seq": Seq2Seq, "chat": Chat, "speech": Speech}
