import { createHash } from 'node:crypto';
import {
  ConflictException,
  Injectable,
  UnprocessableEntityException,
  UseInterceptors,
} from '@nestjs/common';
import { concatMap, of } from 'rxjs';
import { DataSource } from 'typeorm';

const THIS_KEY = `client_id = 'merchant' AND key = $1`;

/**
 * The usual design, at its leanest: one commit claims the key, the handler makes its own, and a
 * third stores the answer. It has the library's two indexes, and nothing for failures or expiry.
 */
@Injectable()
class SeparateCommits {
  constructor(private readonly dataSource: DataSource) {}

  async onModuleInit() {
    await this.dataSource.query(`
      CREATE TABLE idempotency_keys (
        client_id text COLLATE "C", key text COLLATE "C", fingerprint bytea NOT NULL, body text,
        expires_at timestamptz NOT NULL, PRIMARY KEY (client_id, key));
      CREATE INDEX ON idempotency_keys (expires_at)`);
  }

  async intercept(context, next) {
    const { headers, method, url, body } = context.switchToHttp().getRequest();
    const key = headers['idempotency-key'];
    const fingerprint = createHash('sha256')
      .update(JSON.stringify([method, url, body]))
      .digest();
    const claimed = await this.dataSource.query(
      `INSERT INTO idempotency_keys VALUES ('merchant', $1, $2, NULL, now() + '24 hours')
       ON CONFLICT DO NOTHING RETURNING 1`,
      [key, fingerprint],
    );
    if (claimed.length > 0) return next.handle().pipe(concatMap((it) => this.finish(key, it)));

    const [record] = await this.dataSource.query(
      `SELECT fingerprint, body FROM idempotency_keys WHERE ${THIS_KEY}`,
      [key],
    );
    if (!fingerprint.equals(record.fingerprint)) throw new UnprocessableEntityException();
    if (record.body === null) throw new ConflictException();
    context.switchToHttp().getResponse().setHeader('Idempotent-Replayed', 'true');
    return of(JSON.parse(record.body));
  }

  private async finish(key, answer) {
    const update = `UPDATE idempotency_keys SET body = $2 WHERE ${THIS_KEY}`;
    await this.dataSource.query(update, [key, JSON.stringify(answer)]);
    return answer;
  }
}

export const imports = [];
export const Protected = () => UseInterceptors(SeparateCommits);
