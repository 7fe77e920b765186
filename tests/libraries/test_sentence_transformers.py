"""sentence-transformers with published weights: embeddings, search, reranking, training steps and files."""

import pytest

from tests.libraries.harness import compare

pytestmark = pytest.mark.large
NEEDS = "sentence_transformers transformers"
QUESTIONS = ["How do bees find flowers?", "Which river is the longest?", "Wer hat das Telefon erfunden?"]
ANSWERS = ["They follow scent, colour and each other's dances.", "The Nile.", "Reis und Bell, jeder auf seine Weise."]


def encoder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


def embeddings(folder):
    import torch
    from sentence_transformers import SentenceTransformer, util

    model = encoder()
    questions, answers = model.encode(QUESTIONS, batch_size=2), model.encode(ANSWERS, convert_to_tensor=True)
    model.save(path := str(folder / torch.__version__))
    return {
        "embeddings": [questions, answers, model.encode(QUESTIONS[0], output_value="token_embeddings")],
        "truncated": model.encode(ANSWERS, truncate_dim=32, normalize_embeddings=True),
        "similarity": [model.similarity(questions, answers), util.euclidean_sim(questions, answers)],
        "search": util.semantic_search(questions, answers, top_k=2),
        "paraphrases": [pair[1:] for pair in util.paraphrase_mining(model, QUESTIONS + ANSWERS, max_pairs=2)],
        "reloaded": SentenceTransformer(path, device="cpu").encode(ANSWERS),
    }


def test_embeddings(tmp_path):
    compare(embeddings, tmp_path, needs=NEEDS)


def training_steps():
    import torch
    from sentence_transformers.sentence_transformer import losses

    model, scores = encoder().eval(), torch.tensor([0.9, 0.2, 0.5])
    ranking = losses.MultipleNegativesRankingLoss(model, scale=3)
    criteria = [
        ranking,
        losses.CachedMultipleNegativesRankingLoss(model, scale=3, mini_batch_size=2),
        losses.MatryoshkaLoss(model, ranking, [384, 64]),
        losses.CosineSimilarityLoss(model),
        losses.CoSENTLoss(model),
    ]
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.01), []
    for criterion in criteria:
        optimizer.zero_grad()
        (loss := criterion([model.preprocess(texts) for texts in (QUESTIONS, ANSWERS)], scores)).backward()
        found.append([loss, torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)])
        optimizer.step()
    return found, model.encode(QUESTIONS)


def test_training_steps():
    compare(training_steps, needs=NEEDS)


def reranking():
    from sentence_transformers import CrossEncoder

    return CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu").predict(
        [(QUESTIONS[0], a) for a in ANSWERS]
    )


def test_reranking():
    compare(reranking, needs=NEEDS)
