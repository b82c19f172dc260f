import { fingerprintOf } from '../../core/fingerprint.js';
import { isAbsent } from '../../core/identity.js';
import type { Comparison } from '../../core/key-reuse.js';
import type { IdempotentOptions } from '../../core/options.js';
import type { HttpRequest } from './request.js';

const TENANT_HEADERS = [
  'x-tenant-id',
  'x-tenant',
  'tenant-id',
  'x-org-id',
  'x-organization-id',
  'x-workspace-id',
  'x-account-id',
];
const TENANT_MEMBERS = ['tenantId', 'tenant_id', 'tid', 'orgId', 'org_id'];
const CREDENTIALS = ['authorization', 'cookie'];

/** What tells two callers apart where their client id may not, and so must match on a retry. */
export class Vary {
  /** Each is the name that its value has in the hash, and where the request keeps it. */
  private readonly parts: { label: string; source: 'headers' | 'user'; name: string }[];
  private readonly isOff: boolean;
  private readonly covers: string;

  /** `own` are the decorator's options, and `covered` names what the plain fingerprint covers. */
  constructor(options: IdempotentOptions, own: IdempotentOptions, covered: string) {
    const isShared = sharesScope(options);
    const namesClient = !isShared && options.clientId !== undefined;
    const usual = namesClient ? [] : [...TENANT_HEADERS, ...(isShared ? CREDENTIALS : [])];
    // The module's list was not written with this route's shared scope in mind.
    const kept = sharesScope(own) && !own.vary ? CREDENTIALS : [];
    const headers = options.vary?.length ? [...options.vary, ...kept] : usual;
    this.parts = [
      ...headers.map((name) => part('headers', name.toLowerCase())),
      ...(namesClient ? [] : TENANT_MEMBERS.map((name) => part('user', name))),
    ];
    this.isOff = options.vary?.length === 0;
    this.covers = this.isOff || headers.length === 0 ? covered : `${covered}, what "vary" compares`;
  }

  /**
   * Part of the stored format. `plain` is the whole fingerprint of formats 1 and 2, and stays so for
   * a request that has nothing to add. `extra` holds what else those formats left out.
   */
  compare(plain: Buffer, request: Partial<HttpRequest>, extra?: object): Comparison {
    const { covers } = this;
    let added = extra;
    for (const { label, source, name } of this.parts) {
      const value = request[source]?.[name];
      if (isAbsent(value)) continue;
      // As in a client's id, 7 and '7' are one tenant.
      added = { ...added, [label]: /^(number|bigint)$/.test(typeof value) ? String(value) : value };
    }
    if (!added) return { fingerprint: plain, covers };
    const varied = fingerprintOf('vary', plain.toString('hex'), added);
    return this.isOff
      ? { fingerprint: plain, alternative: varied, covers }
      : {
          fingerprint: varied,
          alternative: plain,
          covers: `${covers} (${Object.keys(added).join(', ')})`,
        };
  }
}

function part(source: 'headers' | 'user', name: string): Vary['parts'][number] {
  return { label: `${source}.${name}`, source, name };
}

function sharesScope({ consumer, clientId }: IdempotentOptions): boolean {
  return consumer !== undefined || typeof clientId === 'string';
}
