"""What a thinker, a talker and a vocoder do with a request, for any model."""
