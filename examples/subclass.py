"""A trainer with a loss of its own: a penalty that keeps the softmax's normaliser near 1.

Takes the flags of translate.py, and its rows of "source" and "target".
It needs the logits, so its batches keep their padding.
"""

from translate import main

from s2strain import Seq2SeqTrainer


class ZLossTrainer(Seq2SeqTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        real = inputs["labels"] != -100
        z_loss = (outputs.logits.logsumexp(-1).square() * real).sum() / real.sum()
        self.log_scalars(z_loss=z_loss)
        # A mean over this batch's tokens is all that is asked: the trainer weighs it across batches and ranks.
        loss = loss + 1e-4 * z_loss
        return (loss, outputs) if return_outputs else loss


if __name__ == "__main__":
    main(ZLossTrainer)
