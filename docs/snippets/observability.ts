import { type DynamicModule, Logger } from '@nestjs/common';
import { type Meter, metrics } from '@opentelemetry/api';
import { IdempotencyModule, type Outcome } from 'nestjs-idempotency-keys';

export function recordMetrics(meter: Meter): (outcome: Outcome) => void {
  const advice = { explicitBucketBoundaries: [0.005, 0.025, 0.1, 0.25, 1, 5, 15, 60] };
  const duration = meter.createHistogram('idempotency.duration', { unit: 's', advice });
  const wait = meter.createHistogram('idempotency.wait', { unit: 's', advice });

  return ({ type, source, operation, durationMs, waitedMs }) => {
    // Not the key or the client: each value would become a time series.
    const attributes = { outcome: type, source, operation };
    duration.record(durationMs / 1000, attributes);
    if (waitedMs > 0) wait.record(waitedMs / 1000, attributes);
  };
}

export function withMetrics(): DynamicModule {
  const onOutcome = recordMetrics(metrics.getMeter('idempotency'));
  return IdempotencyModule.forRoot({ onOutcome });
}

export function withAuditLog(): DynamicModule {
  const audit = new Logger('Audit');
  return IdempotencyModule.forRoot({
    onOutcome: ({ type, operation, clientId, key, status }) =>
      audit.log(JSON.stringify({ type, operation, clientId, key, status })),
  });
}
