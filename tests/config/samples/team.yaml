models:
  main:
    type: scripted
    prices: {input: 1.5, output: 6}
  strong:
    type: openai_chat
    id: big-one
    base_url: http://127.0.0.1:9/v1
    api_key_env: DESK_API_KEY
    temperature: 0.2
    timeout: 30s
team:
  name: desk
  description: Écrit des notes, 写笔记.
  model: main
  protocol:
    name: sequential
    rework_to: writer
    on_failure:
      writer: {times: 2, model: main, with_error: true}
      "*": skip
  members:
    - name: research
      members:
        - name: weather-agent
          instructions: [Be brief., Name the city.]
          tools:
            - function: desk_parts:get_weather
              idempotent: true
              timeout: 2m
    - function: desk_parts:writer
    - function: desk_parts:reviewer
  reviewer: reviewer
  limits:
    max_rounds: 3
    timeout_seconds: 90
    max_model_calls: 12
    max_tokens: 25000
  completion:
    require_reviewer_approval: true
