import { createHash } from 'node:crypto';
import { Column, Entity, PrimaryGeneratedColumn, Unique } from 'typeorm';

@Entity('merchants')
@Unique('merchants_api_key', ['apiKeyHash'])
export class Merchant {
  @PrimaryGeneratedColumn('uuid')
  id!: string;

  @Column('text')
  name!: string;

  @Column('text', { name: 'api_key_hash' })
  apiKeyHash!: string;
}

/** API keys are long and random, so a fast hash is enough. */
export function hashApiKey(apiKey: string): string {
  return createHash('sha256').update(apiKey).digest('hex');
}
