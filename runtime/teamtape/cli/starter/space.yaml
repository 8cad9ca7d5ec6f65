# What `teamtape optimize` tries. Each key is a path into team.yaml, and every combination of values is a candidate.
members.weather-agent.model: [stand-in, careful]
members.population-agent.model: [stand-in, careful]
