from tests.sampling.doc_tables import PAGES, TABLES, current


def test_the_reference_tables_are_current():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert all(f"<!-- table: {name} -->" in text for name in TABLES)
    assert text == current(text), "Run: python -m tests.sampling.doc_tables"
