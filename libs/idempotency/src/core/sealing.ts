import {
  createCipheriv,
  createDecipheriv,
  createSecretKey,
  hkdfSync,
  type KeyObject,
  randomBytes,
} from 'node:crypto';
import { GRAPH_MARK, isGraph } from './codec/format.js';
import { IdempotencyException } from './exception.js';
import type { AnswerHeaders, NewRecord, RecordId } from './store.js';

export interface EncryptionOptions {
  /** Random 32-byte keys in base64. The first one seals, and all of them open. */
  keys: readonly string[];
}

// Part of the stored format: sealed bytes are MARK, the key's id, the nonce, the ciphertext, the tag.
const MARK = Buffer.from([0, 1]);
const KEY_ID_BYTES = 8;
const NONCE_BYTES = 12;
const TAG_BYTES = 16;
const NONCE_START = MARK.length + KEY_ID_BYTES;
const TEXT_START = NONCE_START + NONCE_BYTES;
const CIPHER = 'aes-256-gcm';

const FINGERPRINT_BYTES = 32;
/** Equals no request's fingerprint, so a version that cannot open the record never serves it. */
export const SEALED_FINGERPRINT = Buffer.from('sealed');

interface SealingKey {
  /** MARK and the key's id, with which everything that it seals begins. */
  label: Buffer;
  secret: KeyObject;
}

/** Seals what is stored and opens what is read. Without keys it seals nothing. */
export class Vault {
  private readonly keys: SealingKey[];

  constructor(options?: EncryptionOptions) {
    this.keys = options === undefined ? [] : Array.from(keyListOf(options), sealingKey);
  }

  seal(id: RecordId, record: NewRecord): NewRecord {
    if (this.keys.length === 0) return record;
    const { status, headers, body } = record.answer;
    const head = Buffer.from(`${JSON.stringify(headers)}\n`);
    const clear = Buffer.concat([record.fingerprint, head, body]);
    const sealed = this.encrypt(id, `answer ${status}`, clear);
    return { fingerprint: SEALED_FINGERPRINT, answer: { status, headers: {}, body: sealed } };
  }

  open(id: RecordId, record: NewRecord): NewRecord {
    if (record.fingerprint.length === FINGERPRINT_BYTES) return record;
    const { status, body } = record.answer;
    const clear = this.decrypt(id, `answer ${status}`, body);
    const headEnd = clear.indexOf('\n', FINGERPRINT_BYTES);
    const headers = JSON.parse(clear.toString('utf8', FINGERPRINT_BYTES, headEnd)) as AnswerHeaders;
    return {
      fingerprint: clear.subarray(0, FINGERPRINT_BYTES),
      answer: { status, headers, body: clear.subarray(headEnd + 1) },
    };
  }

  /** `bytes` come from the codec, or are a fingerprint. It opens only for the same purpose. */
  sealBytes(id: RecordId, purpose: string, bytes: Buffer): Buffer {
    if (this.keys.length === 0) return bytes;
    const sealed = this.encrypt(id, purpose, bytes);
    // The mark stays in sight, so that format 2 refuses the operation before its handler runs.
    const isMarked = isGraph(bytes) && bytes.length !== FINGERPRINT_BYTES;
    return isMarked ? Buffer.concat([GRAPH_MARK, sealed]) : sealed;
  }

  openBytes(id: RecordId, purpose: string, bytes: Buffer): Buffer {
    // JSON text holds neither byte of MARK, so damage to one of them cannot pass for clear text.
    const rest = isGraph(bytes) ? bytes.subarray(GRAPH_MARK.length) : bytes;
    const isMarked = rest[0] === MARK[0] || rest[1] === MARK[1];
    const isSealed = isMarked && bytes.length !== FINGERPRINT_BYTES;
    return isSealed ? this.decrypt(id, purpose, rest) : bytes;
  }

  private encrypt(id: RecordId, purpose: string, bytes: Buffer): Buffer {
    const [{ label, secret }] = this.keys;
    const nonce = randomBytes(NONCE_BYTES);
    const cipher = createCipheriv(CIPHER, secret, nonce).setAAD(binding(id, purpose));
    return Buffer.concat([label, nonce, cipher.update(bytes), cipher.final(), cipher.getAuthTag()]);
  }

  private decrypt(id: RecordId, purpose: string, sealed: Buffer): Buffer {
    if (this.keys.length === 0) throw cannotOpen(id, 'this instance has no "encryption" option');
    const tagStart = sealed.length - TAG_BYTES;
    if (tagStart < TEXT_START) throw cannotOpen(id, 'it is cut short');
    const key = this.keys.find(({ label }) => label.compare(sealed, 0, NONCE_START) === 0);
    if (!key) throw cannotOpen(id, 'the key that sealed it is not in encryption.keys');
    const decipher = createDecipheriv(CIPHER, key.secret, sealed.subarray(NONCE_START, TEXT_START));
    decipher.setAAD(binding(id, purpose)).setAuthTag(sealed.subarray(tagStart));
    const clear = decipher.update(sealed.subarray(TEXT_START, tagStart));
    try {
      decipher.final();
    } catch {
      throw cannotOpen(id, 'it was changed, or copied from another record');
    }
    return clear;
  }
}

function binding({ clientId, key }: RecordId, purpose: string): Buffer {
  return Buffer.from(JSON.stringify([clientId, key, purpose]));
}

function cannotOpen({ clientId, key }: RecordId, why: string): IdempotencyException {
  const reason = `The sealed record '${key}' of '${clientId}' cannot be opened: ${why}.`;
  return new IdempotencyException('idempotency_unavailable', reason);
}

function keyListOf(options: unknown): unknown[] {
  const { keys } = Object(options) as { keys?: unknown };
  if (Array.isArray(keys) && keys.length > 0) return keys;
  throw new TypeError('encryption.keys must be a list of one or more keys.');
}

/** No error here may quote the value, since a mistyped key is still most of a secret. */
function sealingKey(text: unknown, position: number): SealingKey {
  // Buffer.from() alone would skip whatever is not base64. A secrets file ends with a line break.
  if (typeof text !== 'string' || !/^[A-Za-z0-9+/]{43}=$/.test(text.trim())) {
    const fault = text === undefined || text === '' ? 'is not set' : 'is not 32 bytes in base64';
    throw new TypeError(
      `encryption.keys[${position}] ${fault}. Make a key with: openssl rand -base64 32`,
    );
  }
  const derive = (use: string, length: number): Buffer =>
    Buffer.from(hkdfSync('sha256', Buffer.from(text, 'base64'), '', `idempotency ${use}`, length));
  return {
    label: Buffer.concat([MARK, derive('key id', KEY_ID_BYTES)]),
    secret: createSecretKey(derive('sealing', 32)),
  };
}
