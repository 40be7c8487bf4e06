EOS_TOKEN_ID = 50257  # every text token has a lower id
LONG_SPEECH_CLIP = "1688-142285-0000"
SHORT_SPEECH_CLIP = "1688-142285-0002"


def get_token_ids(transcript):
    return [token.id for word in transcript.words for token in word.tokens]
