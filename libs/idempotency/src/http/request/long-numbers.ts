import type { HttpRequest } from './request.js';

/** Only a number of 16 characters, or with an exponent of 3 digits, can be more than a double holds. */
const LONG = /-?\d(?:[\d.e+-]{15}|[\d.]*e[+-]?\d{3})[\d.e+-]*/.source;
const MAY_HOLD_ONE = new RegExp(`(?:^|[:,[])\\s*${LONG}`, 'i');
const TOKENS = new RegExp(`\\\\.|"|${LONG}`, 'gi');

/**
 * Part of the stored format. `JSON.parse()` rounds a long number, and a handler that reads `rawBody`
 * may not. Returns the body with each such number as exact text, or nothing if it holds none.
 */
export function withLongNumbers({ rawBody, headers }: HttpRequest): unknown {
  if (typeof rawBody !== 'string' && !Buffer.isBuffer(rawBody)) return undefined;
  if (!/json/i.test(headers['content-type'] ?? '')) return undefined;
  const text = rawBody.toString().trimStart();
  if (!MAY_HOLD_ONE.test(text)) return undefined;

  let [quoted, copied, isInString] = ['', 0, false];
  for (const { 0: token, index } of text.matchAll(TOKENS)) {
    if (token === '"') isInString = !isInString;
    else if (!isInString && isRounded(token)) {
      quoted += `${text.slice(copied, index)}"${decimal(token)}"`;
      copied = index + token.length;
    }
  }
  try {
    return copied === 0 ? undefined : JSON.parse(quoted + text.slice(copied));
  } catch {
    // The app's parser takes more than JSON, so the text is compared as it stands.
    return text;
  }
}

/** Past 2^53 even an exact number counts, since its neighbours are rounded to it. */
function isRounded(literal: string): boolean {
  const value = Number(literal);
  return Math.abs(value) > Number.MAX_SAFE_INTEGER || decimal(literal) !== decimal(String(value));
}

/** One spelling for each value: 120, 120.0 and 1.2e2 are all `0.12e3`. */
function decimal(literal: string): string {
  const [, sign, whole, fraction, exponent] = /^(-?)(\d*)\.?(\d*)e?(.*)/i.exec(literal)!;
  const digits = /[1-9](?:\d*[1-9])?/.exec(whole + fraction);
  return digits ? `${sign}0.${digits[0]}e${Number(exponent) + whole.length - digits.index}` : '0';
}
