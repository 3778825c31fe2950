from scripts.reference import PAGE, page


def test_the_reference_is_what_the_code_says():
    assert PAGE.read_text().splitlines() == page().splitlines(), "Run `make reference`."
