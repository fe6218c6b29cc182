"""The former home of `likely_chunks`."""

from llmtrain.data.formats.chunks import likely_chunks as likely_chunks
