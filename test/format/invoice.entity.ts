import { Exclude, Transform } from 'class-transformer';
import { Decimal } from 'decimal.js';
import { Column, Entity, PrimaryGeneratedColumn } from 'typeorm';

const cents = {
  to: (amount) => amount && new Decimal(amount).times(100).toNumber(),
  from: (stored) => (stored === null ? null : new Decimal(stored).div(100)),
};

/** An entity with all that JSON would lose. */
@Entity('invoices')
export class Invoice {
  @PrimaryGeneratedColumn() id;
  @Column('text', { nullable: true }) @Exclude() ownerId;
  @Column('text', { nullable: true }) @Transform(({ value }) => `**${value?.slice(-4)}`) card;
  @Column('bytea', { nullable: true }) signature;
  @Column('timestamptz', { nullable: true }) dueAt;
  @Column('integer', { nullable: true, transformer: cents }) total;

  get tax() {
    if (!this.lines) throw new Error('The lines have not been joined');
    return this.lines.length;
  }

  /** As Vendure loads one: the getter becomes its own property, so that JSON shows it. */
  static loaded(members) {
    const tax = { ...Object.getOwnPropertyDescriptor(Invoice.prototype, 'tax'), enumerable: true };
    return Object.defineProperty(Object.assign(new Invoice(), members), 'tax', tax);
  }
}
