import { createHmac, timingSafeEqual } from 'node:crypto';

export const SIGNATURE_HEADER = 'Processor-Signature';

// Bounds how long a captured delivery stays usable. The processor signs each redelivery anew.
const TOLERANCE_SECONDS = 300;

/** `t=<unix seconds>,v1=<hex HMAC-SHA256 of "<unix seconds>.<body>">` */
export function sign(secret: string, body: Buffer | string, seconds = nowInSeconds()): string {
  const digest = createHmac('sha256', secret).update(`${seconds}.`).update(body).digest('hex');
  return `t=${seconds},v1=${digest}`;
}

export function isSigned(secret: string, body: Buffer, signature: string): boolean {
  const match = /^t=([1-9]\d{0,11}),v1=[0-9a-f]{64}$/.exec(signature);
  if (!match) return false;
  const seconds = Number(match[1]);
  return (
    Math.abs(nowInSeconds() - seconds) <= TOLERANCE_SECONDS &&
    timingSafeEqual(Buffer.from(signature), Buffer.from(sign(secret, body, seconds)))
  );
}

function nowInSeconds(): number {
  return Math.floor(Date.now() / 1000);
}
