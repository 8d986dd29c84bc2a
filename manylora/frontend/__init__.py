"""Text in and out: checks, chat templates, detokenising, stop strings and grammars, behind one `Engine`."""
