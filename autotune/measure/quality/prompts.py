"""Varied openings for the quality gate, written for this project, for workloads that have no text of their own."""

PROMPTS = (
    "The ferry had been gone for an hour when Mara noticed that the suitcase beside her was not",
    "To make a simple lentil soup, first rinse the lentils, then",
    'def merge_sorted(left, right):\n    """Merge two sorted lists into one."""\n    merged = []\n',
    "Question: A tank holds 240 litres and drains at 15 litres a minute. When is it empty?\nAnswer:",
    "Tides rise and fall twice a day because",
    "SELECT customer_id, SUM(total) AS spent\nFROM orders\nWHERE",
    "Dear Ms Okafor,\n\nThank you for your message about the late delivery. We have",
    "La bibliothèque du village n'ouvre que le samedi, parce que",
    "Der Zug nach Hamburg hatte zwanzig Minuten Verspätung, und deshalb",
    "学习一门新的语言，最重要的是",  # noqa: RUF001
    '{"name": "sensor-12", "unit": "celsius", "readings": [18.2, 18.4,',
    "The main difference between a process and a thread is that",
    "Either party may end this agreement by giving thirty days' written notice, provided that",
    "Printing with movable type changed Europe in three ways. First,",
    "Customer: My laptop no longer charges.\nAgent: I am sorry to hear that. Let us begin by",
    "Proof. Suppose that there were only finitely many primes. Then",
)
