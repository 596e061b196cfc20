# Example rules. They expect every provider of one federation under the job `chargefed`.
groups:
  - name: chargefed-provider
    rules:
      - alert: ChargefedNoLeader
        expr: absent(chargefed_leading{job="chargefed"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No provider is serving. Check its process and its database.
      - alert: ChargefedDatabaseFailing
        expr: increase(chargefed_store_failures_total[10m]) > 3
        labels: { severity: warning }
        annotations:
          summary: The provider repeatedly loses its database. Its log has the cause.
      - alert: ChargefedRecoveryWaiting
        expr: chargefed_recovering == 1 and chargefed_leading == 1
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: A restored provider waits for stations. `csp-server status` names them.
      - alert: ChargefedTrainingStalled
        expr: chargefed_training == 1 and changes(chargefed_round[1h]) == 0 and chargefed_leading == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: A campaign is open, but stores no round.

  # A standby keeps the values of its last term, so only the leader's count.
  - name: chargefed-market-day
    rules:
      - alert: ChargefedBidMissing
        expr: chargefed_bid_missing == 1 and chargefed_leading == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The freeze time passed without a bid. `csp-server portfolio` says why.
      - alert: ChargefedBidMostlyEstimated
        expr: >-
          chargefed_bid_estimated_share > 0.2
          and chargefed_bid_missing == 0 and chargefed_leading == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the frozen bid is estimated."
      - alert: ChargefedMeterOverdue
        expr: chargefed_meter_overdue_days > 0 and chargefed_leading == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The meter total of {{ $value }} days is overdue, so they are not settled."
