"""Transcribes speech with Whisper: its token rules, long recordings, and subtitles."""
