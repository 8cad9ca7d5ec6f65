models:
  # These two follow a script, so they need no key. Their prices, per million tokens, are made up.
  stand-in:
    type: scripted
    script: stand_in:reply
    prices: {input: 1, output: 4}
  careful:
    type: scripted
    id: careful
    script: stand_in:careful_reply
    prices: {input: 10, output: 40}

  # For a real model, put OPENAI_API_KEY=... in a file named .env, and change `model` below to `openai`.
  openai:
    type: openai_responses
    id: gpt-5.4
    api_key_env: OPENAI_API_KEY

  # Or serve one yourself, with llama.cpp, Ollama or vLLM.
  local:
    type: openai_chat
    id: my-model
    base_url: http://127.0.0.1:8080/v1
    api_key: ""  # Sends no key. If the server needs one, write api_key_env: NAME in its place.

team:
  name: travel-team
  model: stand-in
  db: teamtape.db
  protocol: coordinate
  instructions: Answer from what the members report.
  members:
    - name: weather-agent
      role: Answers weather questions.
      tools: ["tools:get_weather"]
    - name: population-agent
      role: Answers population questions.
      tools: ["tools:get_population"]
  limits:
    max_model_calls: 20
    timeout_seconds: 90s
