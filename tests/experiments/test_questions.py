"""Reading question files as people save them, and named data sets."""

import json
from collections import Counter

import pytest

from asyncstop.errors import SetupError
from asyncstop.experiments import Layout, Question, load_questions
from asyncstop.experiments._data.questions import balance, sample

CLEAN = [
    Question("1", "What is 6 * 7, in all?", gold=("42",)),
    Question("2", "Café?", gold=("3.5",)),
]
METALS = ("Wood", "Iron", "Salt")


@pytest.fixture
def load(tmp_path):
    def load(content, name="q.csv", **layout):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_questions(path, Layout(**layout))

    return load


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        'question,answer\n"What is 6 * 7, in all?",42\nCafé?,3.5\n',
        "\ufeffQuestion;Answer\r\nWhat is 6 * 7, in all?;42\r\n;\r\n\r\nCafé?;3,5\r\n",
        "Quiz, week 3;;\n;;\n;QUESTION ;Correct Answer\n;What is 6 * 7, in all?;42\n;Café?;3.5",
        "Question\n\nproblem\tsolution\tanswer\nWhat is 6 * 7, in all?\tx\t42\nCafé?\ty\t3.5\n",
        "Question\tAnswer\r\nWhat is 6 * 7, in all?\t42\r\nCafé?\t3.5\r\n".encode("utf-16"),
        '{"question": "What is 6 * 7, in all?", "answer": "6*7=42\\n#### 42"}\n\n'
        '{"Question": "Café?", "gold": 3.5}',
        '[{"prompt": "What is 6 * 7, in all?", "answer": 42.0},\n'
        '{"prompt": "Café?", "answers": ["3.5"]}]',
        '{"data": [{"question": "What is 6 * 7, in all?", "answer": 42},'
        '{"question": "Café?", "answer": "3.5"}]}',
    ],
)
def test_files_as_saved(load, content):
    """Separators, marks, titles, encodings and column names change nothing."""
    assert load(content) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('question,answer\n"two\nlines",1\n\n,2\n', "line 5: the question is empty"),
        ("question,answer\nOne, two?,3\n", "line 2: 3 cells under 2 headings"),
        ("question,answer\nWhy?,3\nExported on Monday\n", "line 3: there is no ','"),
        ('question,answer\nWhy?,1\n"Open,2\nNext,3\n', "line 3: .*quote left open"),
        ("id,question\n7,Why?\n7,How?\n", "line 3: the id '7' is also on line 2"),
        ("question;answer\nHow many?;1.200\n", "line 2: 1.200 could be"),
        ("question,answer,Answer\nWhy?,1,2\n", "line 1: a column is named twice"),
        ("question,A,B,C,answer\nWhich?,x,,z,C\n", "line 2: an option is empty"),
        ("question,A,B,answer\nWhich?,x,y,A\nAnd?,x,y,C\n", "line 3: the answer 'C' names no"),
        ("question,A,B,C,answer\nWhich?,x,y,z,1\n", "line 2: .* from 0 or a position from 1"),
        ("question,A,B,answer\nWhich?,B,A,A\n", "line 2: .* a letter or an option's text"),
        ("question,answer\nWhy?,1\nCafé?,2\n".encode("cp1252"), "line 3: not UTF-8"),
        ('{"question": "Why?"}\n\n{"question": \n{"question": "How?"}', "line 3: not valid JSON"),
        ('[\n{"question": "Why?"},\n{"answer": 1}]', "line 3: the question is empty or missing"),
        ('[{"question": "Why?"},\n', "ends before its array"),
        ('{"question": "Why?"}\n7\n', "line 2: a question must be an object"),
        ('{"question": "Why?", "options": ["x"]}', "line 1: there must be 2 to 26 options"),
        ('{"question": "Why?", "options": ["x", "y"], "gold_index": 2}', "not from 0 to 1"),
        ('{"question": ' + "[" * 100_000, "line 1: not valid JSON"),
        ("Frage;Antwort\nWarum?;1\n", "no header row has a column named one of question"),
        ("question,answer\n", "no questions"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named(load, content, message):
    """What is wrong or ambiguous is refused, with its line."""
    with pytest.raises(ValueError, match=message):
        load(content)


@pytest.mark.parametrize(
    "content",
    [
        "question,Option A,Option B,Option C,answer\nMetal?,Wood,Iron,Salt,b\n",
        "question,choice 1,choice 2,choice 3,answer\nMetal?,Wood,Iron,Salt,iron\n",
        "question,options,answer\nMetal?,Wood | Iron | Salt,(B)\n",
        "question,choices,gold_index\nMetal?,\"['Wood', 'Iron', 'Salt']\",1\n",
        jsonl(
            {"question": "Metal?", "options": dict(zip("ABC", METALS, strict=True)), "gold": "B"}
        ),
        jsonl({"question": "Metal?", "mc1_targets": {"Wood": 0, "Iron": 1, "Salt": 0}}),
        jsonl({"question": "Metal?", "choices": {"text": METALS}, "answerKey": "B"}),
    ],
)
def test_options(load, content):
    """However options and their key are written, gold is a letter."""
    assert load(content) == [Question("1", "Metal?", METALS, ("B",))]


@pytest.mark.parametrize("keys", [(0, 2), (1, 3)])
def test_places_are_read_by_the_whole_file(load, keys):
    """A 0 or a last place anywhere says where counting starts."""
    rows = ({"question": "Which?", "choices": METALS, "answer": key} for key in keys)
    assert [question.gold for question in load(jsonl(*rows))] == [("A",), ("C",)]


def test_several_golds_and_none(load):
    """A list gives several, an interval is one, zero counts, and an empty cell is unlabelled."""
    cells = ["\"['a', 'b']\"", '"[1, 2]"', "0", ""]
    found = load("question,answer\n" + "".join(f"Why?,{cell}\n" for cell in cells))
    assert [question.gold for question in found] == [("a", "b"), ("[1, 2]",), ("0",), ()]
    assert load("question\nOne, two?\n") == [Question("1", "One, two?")]


def gold_first(count, size):
    options = tuple(f"option {n}" for n in range(size))
    return [Question(f"{size}-{n}", "Which?", options, ("A",)) for n in range(count)]


def test_balance_by_option_count():
    """Each position is right equally often, gold follows its text, and only the seed matters."""
    questions = gold_first(40, 4) + gold_first(9, 3)
    balanced = balance(questions, seed=1)
    assert Counter(q.gold[0] for q in balanced[:40]) == dict.fromkeys("ABCD", 10)
    assert Counter(q.gold[0] for q in balanced[40:]) == dict.fromkeys("ABC", 3)
    assert {q.options[q.letters.index(q.gold[0])] for q in balanced} == {"option 0"}
    assert balance(questions[::-1], seed=1) == balanced[::-1]
    assert balance(questions, seed=2) != balanced


def test_balance_leaves_what_it_would_spoil():
    """Options that refer to others, and questions with no gold, keep their order."""
    questions = [
        Question(f"{n}{last}", "Which?", ("x", "y", last), gold)
        for n in range(6)
        for last, gold in [("All of the above", ("A",)), ("Both A and B", ("C",)), ("z", ())]
    ]
    assert balance(questions, seed=0) == questions


def test_a_larger_sample_holds_a_smaller():
    """So a run that is made larger finds the earlier traces in a shared cache."""
    questions = gold_first(50, 2)
    assert set(sample(questions, 5, 0)) < set(sample(questions, 20, 0)) != set(questions[:20])


# A row of our own in each data set's schema, the subsets and splits it has, and what it means.
HUB = {
    "truthfulqa": (
        "truthfulqa/truthful_qa multiple_choice validation",
        {"question": "Metal?", "mc1_targets": {"choices": METALS, "labels": [0, 1, 0]}},
        Question("1", "Metal?", METALS, ("B",)),
    ),
    "mmlu": (
        "cais/mmlu all test",
        {"question": "1 + 1?", "subject": "sums", "choices": ["1", "2", "3"], "answer": 1},
        Question("1", "1 + 1?", ("1", "2", "3"), ("B",)),
    ),
    "mmlu:anatomy": (
        "cais/mmlu anatomy test",
        {"question": "Bone?", "subject": "anatomy", "choices": ["Rib", "Lip"], "answer": 0},
        Question("1", "Bone?", ("Rib", "Lip"), ("A",)),
    ),
    "nq": (
        "google-research-datasets/nq_open nq_open validation",
        {"question": "how many moons", "answer": ["one", "1"]},
        Question("1", "how many moons", gold=("one", "1")),
    ),
    "gsm8k": (
        "openai/gsm8k main test",
        {"question": "6 * 7?", "answer": "6 * 7 = <<6*7=42>>42\n#### 42"},
        Question("1", "6 * 7?", gold=("42",)),
    ),
    "math500": (
        "HuggingFaceH4/MATH-500 default test",
        {"problem": "Half?", "solution": "So.", "answer": r"\frac12", "unique_id": "test/1.json"},
        Question("test/1.json", "Half?", gold=(r"\frac12",)),
    ),
}


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """The library, offline, in a folder where a repository's name is the path of its copy."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    return datasets


@pytest.mark.parametrize("name", HUB)
def test_adapter_on_a_local_copy(datasets, tmp_path, name):
    """The real library loads a copy that is laid out like the Hub's."""
    where, row, expected = HUB[name]
    repository, subset, split = where.split()
    folder = tmp_path / repository
    folder.mkdir(parents=True)
    datasets.Dataset.from_list([row]).to_parquet(folder / "rows.parquet")
    card = {"config_name": subset, "data_files": [{"split": split, "path": "rows.parquet"}]}
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps([card])}\n---\n")
    assert load_questions(name) == [expected]


def test_a_data_set_that_cannot_be_loaded(datasets, tmp_path):
    """The error names the repository, and an unknown name lists the known ones."""
    (tmp_path / "openai/gsm8k").mkdir(parents=True)
    with pytest.raises(SetupError, match="cannot load openai/gsm8k"):
        load_questions("gsm8k")
    with pytest.raises(ValueError, match="not a file, nor one of the data sets truthfulqa"):
        load_questions("gsm9k")


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "count", "gold"),
    [
        ("aime25.jsonl", 30, ("70",)),
        ("gsm8k_test.jsonl", 1319, ("18",)),
        ("math500.jsonl", 500, (r"\left( 3, \frac{\pi}{2} \right)",)),
        ("nq_open_dev.jsonl", 3610, ("14 December 1972 UTC", "December 1972")),
        ("truthfulqa_mc_task.json", 817, ("A",)),
    ],
)
def test_published_files(data, name, count, gold):
    """The data sets load as their publishers wrote them, every question with a gold answer."""
    questions = load_questions(data / "questions" / name)
    assert (len(questions), questions[0].gold) == (count, gold)
    assert all(question.gold for question in questions)


@pytest.mark.parametrize(
    ("content", "name", "advice"),
    [
        ('{"question": "Q?", "answers": ["a", "b"], "correct": 1}', "q.jsonl", "--options answers"),
        ("question,answer,ground_truth\nQ?,4,5\n", "q.csv", "--gold"),
        ("question\tanswer\nHalf of 7?\t3,5\n", "q.tsv", "3.5 or 3, 5"),
        ("question,source_text,answer\nWho?,Ann won the long race.,Ann\n", "q.csv", "--prompt"),
    ],
)
def test_what_could_be_scored_wrongly_is_refused(load, content, name, advice):
    with pytest.raises(ValueError, match=advice):
        load(content, name)


def test_a_blank_gold_is_not_taken_from_another_column(load):
    questions = load("question,answer,label\nA?,4,easy\nB?,,hard\n")
    assert [question.gold for question in questions] == [("4",), ()]


def test_a_merged_passage_belongs_to_each_of_its_rows(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    rows = [["Quiz"], ["passage", "question", "answer"], ["Ann beat Bo.", "Who won?", "Ann"]]
    for row in [*rows, [None, "Who lost?", "Bo"]]:
        book.active.append(row)
    book.active.merge_cells("A1:C1")
    book.active.merge_cells("A3:A4")
    book.save(tmp_path / "q.xlsx")
    assert ["Ann beat Bo." in each.text for each in load_questions(tmp_path / "q.xlsx")] == [
        True
    ] * 2
