"""Transcribes the audio that Parquet files hold as bytes, with whisper-tiny.

python examples/transcribe_parquet.py 'clips/*.parquet' transcripts
"""

import sys

import pipeline

clips = pipeline.read(sys.argv[1])
# One temperature is one greedy attempt, with no retries.
clips.infer("openai/whisper-tiny", language="en", temperature=0).write(sys.argv[2])
