"""What any chat model needs between a request and its tokens: its template, its call format and grammars."""
